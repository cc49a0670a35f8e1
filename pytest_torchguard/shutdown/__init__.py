"""Judging interpreter exit from outside, and naming the test that broke it."""
