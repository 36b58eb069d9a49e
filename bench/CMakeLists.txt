add_executable(floor floor.cpp)
