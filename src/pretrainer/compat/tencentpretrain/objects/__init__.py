"""The classes and `str2*` registries of `tencentpretrain.utils`, for users' own training loops."""
