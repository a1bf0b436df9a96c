"""These are the names of the trailing metadata that a failed call carries."""

ERROR_CODE = "clusterctl-error-code"
ERROR_PARAM = "clusterctl-error-param"
RETRY_AFTER = "retry-after"  # in seconds
