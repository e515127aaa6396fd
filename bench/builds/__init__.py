"""Measuring builds of logit_kernels in worker processes, for the speed gates and the history.

A build is a directory that contains the compiled `logit_kernels` package.
"""
