"""The back end for `torch.compile`: each graph that Dynamo captures becomes an artifact."""
