"""The text of `--text natural`."""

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
