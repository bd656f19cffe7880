"""An OpenAI-compatible gateway that keeps LLM serving responsive under overload.

These three names are the whole public Python surface; every module below is private.
"""

from tidegate.core.engines.caps import AdmissionLimits, EngineAdmission, EngineMetrics

__all__ = ["AdmissionLimits", "EngineAdmission", "EngineMetrics"]
