import sys

from llmconform.cli.main import main

sys.exit(main())
