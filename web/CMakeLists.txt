# The page is bundled into one HTML file, and that into the program. Only what bundling needs is installed here.
set(manifest ${CMAKE_CURRENT_SOURCE_DIR}/package.json ${CMAKE_CURRENT_SOURCE_DIR}/package-lock.json)
add_custom_command(OUTPUT installed.stamp
  COMMAND ${CMAKE_COMMAND} -E copy ${manifest} .
  COMMAND ${NPM} ci --omit=dev --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel=error
  COMMAND ${CMAKE_COMMAND} -E touch installed.stamp
  DEPENDS ${manifest}
  COMMENT "Installing the web page's libraries")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*)
add_custom_command(OUTPUT web_page.cpp
  COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/bundle.js .
  COMMAND ${NODE} bundle.js ${CMAKE_CURRENT_SOURCE_DIR}/src
  DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/installed.stamp bundle.js tsconfig.json ${sources}
  COMMENT "Bundling the web page")
nibble_library(web SOURCES ${CMAKE_CURRENT_BINARY_DIR}/web_page.cpp)
