from tests.support.azurite import azure_url, azurite
from tests.support.mock_bucket import bucket
from tests.support.rclone import rclone_mount
from tests.support.s3 import s3, s3_mount, s3_url
from tests.support.storage import mount, quick_retries, secure_web, web

__all__ = [
    "azure_url", "azurite", "bucket", "mount", "quick_retries", "rclone_mount", "s3", "s3_mount", "s3_url",
    "secure_web", "web",
]  # fmt: skip
