add_executable(floor floor.cpp)
add_executable(connections connections.cpp)
target_link_libraries(connections PRIVATE rdmacm ibverbs)
