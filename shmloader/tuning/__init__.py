"""Try worker counts on a real source, and report what each gives."""

from shmloader.tuning.report import Tuning
from shmloader.tuning.search import tune
from shmloader.tuning.trial import Trial

__all__ = ["Trial", "Tuning", "tune"]
