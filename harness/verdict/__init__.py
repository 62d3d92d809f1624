"""Makes the verdict of a run. The exit status and every report only put it into words.

Everything that can keep a provider from passing is a `Reason`, and the verdict follows from the
reasons alone. What goes in is the run folder: its manifest, results, probes, benchmark stages and
comparison with a baseline. Nothing here sends a request.

1. While the run goes on, `decide_outcome` (harness/results.py) gives each case an outcome.
2. `summarise` (summary.py) collects each provider's reasons: from those outcomes, from the pass
   criteria (criteria.py), from the clients' verdicts (clients.py), and from stale waivers
   (faults.py) or the comparison with a baseline (compare.py). A fidelity run has scores in place
   of cases, so harness/fidelity collects its reasons.
3. `ReasonKind` (reasons.py) says whether each reason fails, and the first row that fits wins:

       a provider's reasons   for example                                verdict     exit status
       any that fails         a broken rule, a regression, a missed SLO  failed      1
       any other              a partial run, an error, too few answers   incomplete  2
       none                                                              passed      0

   A run exits with the first of these statuses that any provider has, and with 2 if it has
   no provider.

Reports show the broken rules by cause (causes.py), which has no part in the verdict.

A report that joins runs, or leaves out private details, starts from the reasons of each whole run.
It never works them out again from what is left.
"""
