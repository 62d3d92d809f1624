"""Loads a provider, and judges and measures every reply.

A busy client sends and reads late, and its lateness would count against the server. So one thread
only makes requests, sends them on time, and keeps bytes and times. The rest is done elsewhere.

    main thread               worker                       analyzer process
    StageRunner               Worker                       ReplyAnalyzer
        | --- update() ---------> | --- batches of Records ---> |
        | <------ StageTotals --- | <---------- StageTotals --- |
        v                         ^
    StageLog                      | RecordQueue
    (the run folder)          loop thread: Driver, Channel <== sockets ==> server

The loop thread (`load/`) sends the requests of a `workload/`. It parses a reply only to find its
end, unless the next turn of a conversation needs it. On Linux the kernel stamps what arrives, so a
late read keeps its true time. Each request becomes a `Record`, and those are pickled in batches.

A worker (`workers`) has one loop thread. Five times a second, or faster when there is a
backlog, it takes the batches and has them analyzed. By default there is one worker, an object that
the main thread calls. With `--processes` or `--ray` each is a process, with a loop thread and an
analyzer of its own. It is sent the provider's settings, and reads the keys from its environment.

The analyzer (`measure/`) applies the rules, measures each reply and masks secrets. It has a process
of its own, at a low priority, so that it never holds the loop thread's interpreter lock. The main
thread does its work instead if the load is light, or if the provider or a user's rule exists only
in the main process. If analysis falls far behind, sending waits, so that memory stays bounded.

The main thread (`runner`) merges the workers' totals, writes samples as they come,
shows progress and takes Ctrl-C. When a stage ends, it computes the stage's row and checks it.
With `--metrics`, one more thread scrapes the server.

`calibration/` measures the error of all this, against a server in another process.
"""
