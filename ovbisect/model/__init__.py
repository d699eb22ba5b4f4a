"""The plain types that carry everything: Graph, Probe and Record; and a model's inputs."""
