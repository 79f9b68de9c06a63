cmake_minimum_required(VERSION 3.28)
project(train LANGUAGES CXX)

find_package(shardkeep 0.1 REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE shardkeep::shardkeep)
