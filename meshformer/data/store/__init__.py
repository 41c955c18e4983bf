"""Tokenised data on disk, made once and found again."""
