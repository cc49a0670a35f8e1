"""Judging interpreter exit from outside, and blaming the test that broke it."""
