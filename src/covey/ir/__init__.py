"""Programs: equations, intrinsics, local bodies, a checker, a printer and an interpreter."""
