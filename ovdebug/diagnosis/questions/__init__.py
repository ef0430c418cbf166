"""One file per question. Each has `ask(case)`, which returns findings.

A finding's rank orders it among the others, lowest first:

0 the model cannot run or cannot be finite, 1 it is fed or driven otherwise, 2 a layer or the state is broken,
3 a setting costs accuracy, 4 a risk that this run did not meet, 5 expected error, 6 no bug.
"""
