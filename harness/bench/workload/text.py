"""Makes text of a chosen length for synthetic prompts, from random words or from prose."""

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
RANDOM_WORDS = 2**15  # in the corpus of random words
TOKEN = re.compile(r" ?(?:[A-Za-z]{1,12}|\S)")  # near enough to how English is tokenized

# The text of `--text natural`.
PROSE = """
The ferry left the harbour a little after six, while the market was still being set up along the
quay. Most of the passengers were regulars who knew which benches stayed dry, and they had taken
them before the visitors had finished buying their tickets. The crossing takes about an hour in
good weather. In winter it can take twice as long, and on a few days each year the boat does not
sail at all, so the shop on the island keeps enough flour and fuel to last a week.

Nobody is sure when the first people settled there. The oldest walls are made of stone that must
have been carried up from the beach by hand, and they stand so close together that the lanes
between them never see the sun. A teacher who spent a summer measuring them decided that they were
built to shelter sheep from the wind. Her students thought that they looked more like the rooms of
one large house, and the argument has never been settled.

Bread is simple to make and hard to make well. You mix flour, water, salt and yeast, and then you
wait. If the kitchen is cold the dough will rise slowly, which is no bad thing, because a slow rise
gives a better flavour. The most common mistake is to add more flour when the dough feels sticky.
It is better to wet your hands, fold it a few times, and leave it alone for half an hour before you
try again.

When a program becomes slow, it is tempting to guess at the cause and start changing things. That
rarely works. The better habit is to measure first, change one thing, and measure again. Quite
often the time turns out to be spent somewhere that nobody suspected, such as opening the same file
a thousand times or waiting for an answer that could have been asked for much earlier. Once the
real cause is known, the repair is usually small.

The council met on Tuesday to discuss the bridge. The engineer explained that the steel was sound
but that the road surface would have to be replaced within three years. Closing one lane at a time
would take the whole summer, whereas closing both would let the work be done in five weeks. Several
shop owners said that they could not survive five weeks without traffic. After two hours the
members agreed to ask for a second estimate and to vote at their next meeting.

Rivers move more than water. Every flood lifts sand and gravel from the outside of a bend and drops
it on the inside of the next, so that over the centuries the whole channel wanders across its
valley. Old maps show villages on the bank that now stand a mile away from it. Farmers value the
soil that is left behind, although they know that the same process may one day take their fields
back.

Dear neighbour, thank you for looking after the garden while we were away. We came home late on
Sunday and were surprised to find the tomatoes in better health than we had left them. Please keep
the spare key for now, since we may have to travel again in the autumn. If you are free on Friday
evening, we would be glad to cook you dinner and tell you about the trip, including the night that
we spent at the wrong station.

A good map leaves almost everything out. A driver needs to see which roads connect, a walker needs
to see how steep the ground is, and a sailor cares mainly about what lies under the surface. Each
of them would find the other two maps nearly useless. The skill of the person who draws one lies in
knowing who will read it, what they are trying to decide, and how little time they will have to
look.
"""


class Corpus:
    """Cuts passages out of one long text, so that 100,000 tokens take well under a millisecond."""

    def __init__(self, tokens: list[str]) -> None:
        self._text = "".join(tokens)
        self._starts = array("L", accumulate(map(len, tokens), initial=0))
        self.size = len(tokens)

    def passage(self, key: int, tokens: int) -> str:
        """Returns a passage that begins with a space and with words that only this key has.

        A shorter passage is the start of a longer one with the same key.
        """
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
    """Returns the corpus of a text, or of random words if there is none."""
    if text is None:
        return Corpus([f" {word}" for word in random.Random(0).choices(WORDS, k=RANDOM_WORDS)])
    return Corpus(TOKEN.findall(" ".join(text.split())))
