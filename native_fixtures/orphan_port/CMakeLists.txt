cmake_minimum_required(VERSION 3.18)
project(orphan_port C)

add_executable(trainer_broken src/trainer.c)
add_executable(trainer_fixed src/trainer.c)
target_compile_definitions(trainer_fixed PRIVATE FIXED)
