"""One file with a run of one machine, to be judged on another."""
