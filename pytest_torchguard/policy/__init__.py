"""Fail, warn or accept?"""
