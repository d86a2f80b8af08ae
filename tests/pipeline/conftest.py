from tests.support.clock import clock
from tests.support.s3 import s3, s3_mount, s3_url

__all__ = ["clock", "s3", "s3_mount", "s3_url"]
