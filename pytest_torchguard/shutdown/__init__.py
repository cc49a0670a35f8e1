"""Judging interpreter exit from outside, and blame the test that broke it."""
