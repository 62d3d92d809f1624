"""Makes the verdict of a run. The exit status and every report only put it into words.

A verdict comes from a list of reasons, each of a kind that `reasons.py` lists:

    run folder ─▶ summary.py ─▶ reasons ─▶ failed      if any reason is of a kind that fails
                                        ─▶ incomplete  otherwise, if there is any reason
                                        ─▶ passed      if there is none

`proof.py` says what must have been seen to work, `latency_targets.py` whether `--slo` was met, and
`clients.py` whether a client will work. Nothing here sends a request.

A report that joins runs, or leaves out private details, starts from the reasons of each whole run.
It never works them out again from what is left.
"""
