// Empty on purpose. A program that calls dlopen("libibverbs.so") gets this object, and our library through it.
