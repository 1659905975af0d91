"""Records a training run from within its process. machine.py is the place to start reading."""
