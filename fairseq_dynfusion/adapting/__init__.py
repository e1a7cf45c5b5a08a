"""``dynfusion adapt``: adapts a trained translator to a new domain with raw text."""
