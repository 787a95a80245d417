"""Texts, pairs, pictures and recordings, with their labels, from tables and folders as people keep them."""
