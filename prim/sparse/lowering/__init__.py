"""Write a jaxpr so that each entry's dependence shows: calls inlined, independent loops mapped."""
