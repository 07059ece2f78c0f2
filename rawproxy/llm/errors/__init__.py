"""Our error codes, and how a vendor's error gets one."""
