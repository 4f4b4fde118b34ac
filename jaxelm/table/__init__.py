"""Data frames as arrays of numbers. The one-call fits do this themselves."""

from jaxelm.table.encoding import Encoder, encode
from jaxelm.table.learning import encoder

__all__ = ["Encoder", "encode", "encoder"]
