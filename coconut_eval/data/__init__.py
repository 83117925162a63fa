"""Problems from files, and the pairs that are made of them."""
