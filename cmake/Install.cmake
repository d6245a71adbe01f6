# The program goes to bin/, and what it opens at run time to lib/nibble/. A wheel holds the same two folders.
if(POLICY CMP0177)
  cmake_policy(SET CMP0177 NEW)
endif()
set(root ".")
if(SKBUILD)
  set(root ${SKBUILD_DATA_DIR})
endif()

install(TARGETS nibble RUNTIME_DEPENDENCY_SET libraries DESTINATION ${root}/bin)
foreach(module IN LISTS NIBBLE_MODULES)
  install(TARGETS ${module} DESTINATION ${root}/lib/nibble)
endforeach()

if(SKBUILD)
  # Unlike RUNPATH, RPATH also serves the libraries' own dependencies, and the modules'.
  set_target_properties(nibble PROPERTIES INSTALL_RPATH $ORIGIN/../lib/nibble)
  target_link_options(nibble PRIVATE LINKER:--disable-new-dtags)
  # The GPU's driver and MPI need the machine's own C and C++ runtimes.
  install(RUNTIME_DEPENDENCY_SET libraries
    PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\\+\\+)\\.so"
    DESTINATION ${root}/lib/nibble)
  # A wheel has no links, so each library would be in it twice.
  install(CODE "file(GLOB libraries [[${root}/lib/nibble/*]])")
  install(CODE [[
    foreach(library IN LISTS libraries)
      if(IS_SYMLINK "${library}")
        file(REAL_PATH "${library}" file)
        file(RENAME "${file}" "${library}")
      endif()
    endforeach()]])
endif()
