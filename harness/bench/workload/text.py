"""Text of a chosen length for synthetic prompts: random words, or passages of natural text."""

import random
import re
from array import array
from functools import cache
from itertools import accumulate

# Each is one token, after a space, in the tokenizers of GPT, Llama, Qwen and their kin.
WORDS = """
air animal answer apple arm art baby back ball bank base bed bird black blue board boat body book
box boy bread bridge brother business car card care case cat center chair change child city class
cloud coast coffee cold color company corner country course cover cup dance dark day deep desk dog
door dream dress drive earth east edge egg end energy engine eye face fact family farm father field
film fire fish floor food foot forest friend fruit game garden gas girl glass gold grass green
ground group hair hall hand head heart heat hill history home horse hotel hour house ice idea iron
island job key king kitchen lake land language law leaf letter life light line list machine map
market meal metal milk mind minute money month moon morning mother mountain music name night north
note number ocean office oil page paper park party path people picture place plan plant point power
rain river road rock roof room salt sand school sea season seed ship shop sky snow song sound south
space spring star station stone story street summer sun table team time town train tree valley voice
wall water wave week west wheel wind window winter wood word world year
""".split()  # noqa: SIM905
HEAD_WORDS = 4  # enough that no two passages of a run begin alike
RANDOM_WORDS = 2**15
TOKEN = re.compile(r" ?(?:[A-Za-z]{1,12}|\S)")  # near enough to how English is tokenized


class Corpus:
    """Cuts passages out of one long text, so that 100,000 tokens take well under a millisecond."""

    def __init__(self, tokens: list[str]) -> None:
        self._text = "".join(tokens)
        self._starts = array("L", accumulate(map(len, tokens), initial=0))
        self.size = len(tokens)

    def passage(self, key: int, tokens: int) -> str:
        """Begins with a space and words of its own. A shorter one is the start of a longer."""
        parts = []
        for _ in range(min(tokens, HEAD_WORDS)):
            key, word = divmod(key, len(WORDS))
            parts.append(" " + WORDS[word])
        start, left = key % self.size, tokens - HEAD_WORDS
        while left > 0:
            end = min(self.size, start + left)
            parts.append(" " + self._text[self._starts[start] : self._starts[end]].lstrip())
            start, left = 0, left - (end - start)
        return "".join(parts)


@cache
def corpus_of(text: str | None) -> Corpus:
    """Of random words, if there is no text."""
    if text is None:
        return Corpus([f" {word}" for word in random.Random(0).choices(WORDS, k=RANDOM_WORDS)])
    return Corpus(TOKEN.findall(" ".join(text.split())))
