"""The C++ of launches in an AOTInductor package, which needs neither the plugin nor Triton."""
