"""After a failure: the parts of a graph from which the pipeline learns which node is at fault."""
