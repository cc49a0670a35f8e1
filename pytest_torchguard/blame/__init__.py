"""Whose is it, and is it still there?"""
