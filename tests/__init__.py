import gc

# Garbage collection takes a third of torch's import, in each process that runs a module of the tests.
gc.set_threshold(50_000)
