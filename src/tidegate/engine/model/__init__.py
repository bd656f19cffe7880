"""The part of the engine that computes, and the only one that imports torch."""
