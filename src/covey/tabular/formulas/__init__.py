"""Model formulas: their text at the analyst, their terms as data, and their matrix at a site."""
