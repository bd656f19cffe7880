"""What a gateway decides when it is one of several. docs/replicas.md explains the method."""
