//! KV connectors for serving engines: transfer, offload and their composer.
