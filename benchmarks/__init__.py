"""The benchmarks behind `doit bench`. They are part of a checkout, not of the installed package."""
