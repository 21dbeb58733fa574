"""From rules to a plan, and the ways to read one."""
