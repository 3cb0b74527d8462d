"""From a sparse matrix to its solves, its determinant and its selected inverse."""
