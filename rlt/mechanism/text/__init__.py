"""Swaps in a language model, measured on running text by the loss of the tokens that follow."""
