"""Detects overridden methods, so that a fast path runs only for the methods that it inlines."""


def is_overridden(instance: object, base: type, *method_names: str) -> bool:
    """Whether a subclass or an instance attribute replaces any of these methods of `base`."""
    return any(
        name in vars(instance) or getattr(type(instance), name) is not getattr(base, name)
        for name in method_names
    )


def is_user_defined(instance: object, *method_names: str) -> bool:
    """Whether an instance attribute or a class outside ohmtorch defines any of these methods."""
    user_classes = [
        cls for cls in type(instance).__mro__ if not cls.__module__.startswith("ohmtorch.")
    ]
    return any(name in vars(owner) for owner in (instance, *user_classes) for name in method_names)
