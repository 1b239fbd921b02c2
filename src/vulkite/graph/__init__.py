"""A model as a graph of a few ops. Building a node checks its shapes and folds its constants."""
