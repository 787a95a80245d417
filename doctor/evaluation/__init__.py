"""The one engine: plan the targets, build a candidate, run it, judge it, and write it out."""
