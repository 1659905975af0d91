"""The verdict of `gradtool diff`: whether two dumps differ by rounding, by a constant factor, or by something else."""
