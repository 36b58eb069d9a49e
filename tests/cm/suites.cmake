# The tests of librdmacm.
