"""Short work as one native call.

A step, or attention on a few tokens, is so little arithmetic that Python takes most of its time.
So its own code runs once under a recorder, and later calls replay the kernel calls that it made.
A step is recorded as it runs (`steps`). A pass over whole sequences is recorded on stand-ins whose
sizes are symbols, so that it serves every length and batch size (`passes`).

Whatever could notice (a hook, a patch, a listener, autograd, a compiler) gets the code itself, and
so does anything that was not there at the recording, for the sake of its errors.
"""
