from llmconform.providers.scripted.switches import Switches

FAULTS = Switches()
