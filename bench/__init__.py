"""parmap's benchmark: `python -m bench --help`.

    __main__ -> suites/ lists trials -> supervisor starts a fresh process for each -> trial times the work
                                                  <- one row for each measurement <-
             -> results checks that outputs are equal, saves and prints -> chart draws

`data` makes the inputs, `workloads` holds the functions, and `systems/` runs a workload on parmap or on a peer.
"""
